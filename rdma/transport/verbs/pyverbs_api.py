"""The one place that imports pyverbs, which is optional and comes from the distribution."""

import ctypes
import functools
import logging
import os
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from slotwise.rdma.errors import NoVerbs

_kernel_objects: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def load() -> SimpleNamespace:
    # pyverbs calls logging.basicConfig on import, which does nothing if the root has a handler.
    root, placeholder = logging.getLogger(), logging.NullHandler()
    root.addHandler(placeholder)
    try:
        from pyverbs import addr, cq, device, fork, mr, pd, pyverbs_error, qp, wr
    except ImportError as error:
        raise NoVerbs(f"pyverbs cannot be imported ({error}); see docs/weights.md") from None
    finally:
        root.removeHandler(placeholder)
    os.register_at_fork(after_in_child=_leak_parents_objects)
    return SimpleNamespace(
        Error=pyverbs_error.PyverbsError,
        get_device_list=device.get_device_list,
        is_fork_initialized=fork.is_fork_initialized,
        Context=device.Context,
        PD=_tracked(pd.PD),
        MR=_tracked(mr.MR),
        CQ=_tracked(cq.CQ),
        QP=_tracked(qp.QP),
        QPCap=qp.QPCap,
        QPInitAttr=qp.QPInitAttr,
        QPAttr=qp.QPAttr,
        GID=addr.GID,
        GlobalRoute=addr.GlobalRoute,
        AHAttr=addr.AHAttr,
        SGE=wr.SGE,
        SendWR=wr.SendWR,
    )


def _tracked(kind: Callable[..., Any]) -> Callable[..., Any]:
    def make(*arguments: Any, **options: Any) -> Any:
        _kernel_objects.add(made := kind(*arguments, **options))
        return made

    return make


def _leak_parents_objects() -> None:
    """A child shares the device's file: freeing its copy, even at exit, destroys the original."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_kernel_objects)))
