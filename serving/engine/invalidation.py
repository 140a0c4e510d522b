"""Drops the prefixes, graphs and running work that a change to the model has made stale.

Every step glances at the model. It is read whole after a request is submitted, and again when the
last one ends, so a prefix is trusted only if the reads on both sides of it agree.
"""

import warnings

from slotwise.serving.engine.loop import StepLoop
from slotwise.serving.engine.model_runner import Runner
from slotwise.serving.engine.model_watch import Fingerprint, ModelWatch
from slotwise.serving.engine.packed import PackedModel
from slotwise.serving.engine.request import Request
from slotwise.serving.engine.scheduler import Scheduler
from slotwise.serving.hf.attention import lock_of
from slotwise.serving.hf.dropout import DropoutWarning
from slotwise.serving.hf.hooks import HookIntervened, run_watching_hooks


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
        self._has_run = False  # Whether a step has run since the last read.
        self._hooks_intervene = False
        self._has_told_of_blind_spot = False

    def note_new_call(self) -> None:
        self._must_read = True

    def step(self) -> list[Request]:
        is_first = self._must_read
        try:
            advanced = self._step(self.follow_model(), is_first)
        except HookIntervened:
            self._loop.restart()
            self._hooks_intervene = self._must_read = True
            advanced = self._step(self.follow_model(), is_first)
        self._watch.after_passes()
        if self._scheduler.shares_prefixes and not self._scheduler.requests:
            self._apply(self._watch.read(), was_touched=False)
        return advanced

    def follow_model(self) -> Fingerprint:
        """Reads the model if there is a reason to."""
        was_touched = self._watch.was_touched()
        if self._known and not (self._must_read or was_touched):
            return self._known
        self._must_read = True  # We may be interrupted, or refuse the model.
        now = self._watch.read()
        self._check(now)
        if now.hooks or now.opaque:  # A graph holds whatever their Python did at its capture.
            self._runner.forget_graphs()
        self._apply(now, was_touched)
        self._must_read = False
        return now

    def _step(self, known: Fingerprint, is_first: bool) -> list[Request]:
        """Hooks are watched, so that one which only records costs no trial and no new start."""
        self._has_run, watches = True, bool(known.hooks) and not self._hooks_intervene
        # The compiler would trace each step's wrappers anew.
        self._packed.skips_compiled_layers = watches and bool(known.blind_spot)
        if not watches:
            return self._loop.step()
        with lock_of(self._packed.model.config):
            return run_watching_hooks(known.hooks, self._loop.step, compares_values=is_first)

    def _check(self, now: Fingerprint) -> None:
        """Refuses a model that a new engine would refuse, or that needs another pool."""
        known = self._known
        is_rebuilt = not known or now.description != known.description
        if is_rebuilt:
            self._dropout_warning.check(self._packed.model)
        if known and now.hook_ids != known.hook_ids and self._hooks_intervene:
            self._loop.restart()
            self._hooks_intervene = False
        self._packed.refit(has_new_code=self._hooks_intervene or (is_rebuilt and bool(now.opaque)))
        if now.blind_spot and self._scheduler.shares_prefixes and not self._has_told_of_blind_spot:
            self._has_told_of_blind_spot = True
            warnings.warn(f"no prefix is kept between calls: {now.blind_spot}", stacklevel=2)

    def _apply(self, now: Fingerprint, was_touched: bool) -> None:
        known = self._known or now
        has_changed = now.name != known.name
        # What a model changes in itself as it runs must not restart its requests for ever.
        is_own_doing = now.has_changed_itself and not was_touched and now.weights == known.weights
        if now.blind_spot or known.blind_spot or (has_changed and (self._has_run or is_own_doing)):
            self._epoch += 1
        if has_changed and not is_own_doing:
            self._loop.restart()
        if has_changed or (now.addresses, now.hook_ids) != (known.addresses, known.hook_ids):
            self._runner.forget_graphs()
        self._scheduler.model_name = self._epoch, now.name
        self._known, self._has_run = now, False
