"""Drops the prefixes, graphs and running work that a change to the model has made stale.

Every step glances at the model. It is read whole after a request is submitted, and again when the
last one ends, so a prefix is trusted only if the reads on both sides of it agree.
"""

import warnings

from slotwise.serving.engine.loop import StepLoop
from slotwise.serving.engine.request import Request
from slotwise.serving.engine.runner import Runner
from slotwise.serving.engine.scheduler import Scheduler
from slotwise.serving.models.dropout import DropoutWarning
from slotwise.serving.models.hooks import HookIntervened, run_watching_hooks
from slotwise.serving.models.model_watch import Fingerprint, ModelWatch
from slotwise.serving.models.packed import PackedModel


class Invalidator:
    def __init__(
        self, packed: PackedModel, runner: Runner, scheduler: Scheduler, loop: StepLoop
    ) -> None:
        self._packed, self._runner, self._scheduler, self._loop = packed, runner, scheduler, loop
        self._watch = ModelWatch(packed.model, scheduler.shares_prefixes, runner.cache.kernels)
        self._dropout_warning = DropoutWarning()
        self._dropout_warning.check(packed.model)
        self._known: Fingerprint | None = None
        self._epoch = 0  # Prefixes of an earlier one are never found again.
        self._must_read = True
        self._hooks_intervene = False
        self._has_told_of_blind_spot = False

    def note_new_call(self) -> None:
        self._must_read = True

    def step(self) -> list[Request]:
        scheduler, known = self._scheduler, self.follow_model()
        if known and known.hooks and not self._hooks_intervene:
            advanced = self._step_watching_hooks(known)
        else:
            advanced = self._loop.step()
        self._watch.after_passes()
        if known:  # No caller's code has run since that read.
            scheduler.has_published = False
        if not scheduler.requests and scheduler.shares_prefixes:
            if not known:
                self._apply(self._watch.read(), was_touched=False)
            scheduler.index_answers()
            scheduler.has_published = False
        return advanced

    def follow_model(self) -> Fingerprint | None:
        """Reads the model if there is a reason to, and then returns what it found."""
        was_touched = self._watch.was_touched()
        if not (self._must_read or was_touched):
            return None
        self._must_read = True  # We may be interrupted, or refuse the model.
        now = self._watch.read()
        self._check(now)
        if now.hooks or now.opaque:  # A graph holds whatever their Python did at its capture.
            self._runner.forget_graphs()
        self._apply(now, was_touched)
        self._must_read = False
        return now

    def _check(self, now: Fingerprint) -> None:
        """Refuses a model that a new engine would refuse, or that needs another pool."""
        known = self._known
        is_rebuilt = not known or now.description != known.description
        if is_rebuilt:
            self._dropout_warning.check(self._packed.model)
        if known and now.hook_ids != known.hook_ids and self._hooks_intervene:
            self._loop.restart()
            self._hooks_intervene = False
        self._packed.refit(probe=self._hooks_intervene or (is_rebuilt and bool(now.opaque)))
        if now.blind_spot and self._scheduler.shares_prefixes and not self._has_told_of_blind_spot:
            self._has_told_of_blind_spot = True
            warnings.warn(f"no prefix is kept between calls: {now.blind_spot}", stacklevel=2)

    def _apply(self, now: Fingerprint, was_touched: bool) -> None:
        known, scheduler = self._known or now, self._scheduler
        has_changed = now.name != known.name
        # What a model changes in itself as it runs must not restart its requests for ever.
        must_restart = now.weights != known.weights or (has_changed and was_touched)
        may_be_misnamed = scheduler.has_published or not must_restart
        if now.blind_spot or known.blind_spot or (has_changed and may_be_misnamed):
            self._epoch += 1
        if must_restart:
            self._loop.restart()
        if has_changed or (now.addresses, now.hook_ids) != (known.addresses, known.hook_ids):
            self._runner.forget_graphs()
        scheduler.model_name, scheduler.has_published = (self._epoch, now.name), False
        self._known = now

    def _step_watching_hooks(self, known: Fingerprint) -> list[Request]:
        """A hook that only records is spared trial passes, and the requests a new start."""
        try:
            return run_watching_hooks(known.hooks, self._loop.step)
        except HookIntervened:
            self._loop.restart()
            self._hooks_intervene = self._must_read = True
        self.follow_model()
        return self._loop.step()
