"""The attributes of the object in which DeepSpeed wraps an optimizer under ZeRO or half precision."""

import weakref
from typing import Any


def wrap(optimizer: Any, engine: Any) -> Any:
    """Return a second object with the same class and state, so that schedulers accept it as they do the optimizer."""
    own = weakref.proxy(engine)
    members = {
        "__module__": __name__,
        "optimizer": property(lambda _: optimizer),
        "cur_scale": property(lambda _: own.loss_scale),
        "loss_scale": property(lambda _: own.loss_scale),
        "overflow": property(lambda _: own.has_overflowed()),
        "__reduce_ex__": lambda _, protocol: optimizer.__reduce_ex__(protocol),
    }
    wrapper: Any = object.__new__(type(type(optimizer).__name__, (type(optimizer),), members))
    wrapper.__dict__ = vars(optimizer)
    return wrapper
