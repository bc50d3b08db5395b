"""The operations at which the host waits for a device."""

from typing import Any

import torch

aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host must read a value, the size of a result, or a solver's status.
_WAITING = {aten._local_scalar_dense, aten.equal, aten.is_nonzero, aten.nonzero, aten.bincount}
_WAITING |= {aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.masked_select}
_WAITING |= {aten._linalg_eigh, aten._linalg_svd, aten._linalg_check_errors, aten.linalg_pinv}


def waits(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether this call of an ATen operation would wait, with its tensors on a GPU."""
    if func.overloadpacket in INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if func.overloadpacket is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return func.overloadpacket in _WAITING
