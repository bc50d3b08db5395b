"""Import this to give the emulated device CUDA's autocast lists, read from torch's own header."""

import re
from pathlib import Path

import torch

from benchmarks.cost.emulated_device import each

HEADER = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_everything, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def register(listing, dtype):
    body = re.search(rf"#define {listing}\(_\)(.*?)\n\n", HEADER, re.S).group(1)
    for entry in re.findall(r"_\(([\w, ]+)\)", body):
        name, _, overload = entry.partition(", ")
        op = getattr(getattr(torch.ops.aten, name, None), overload or "default", None)
        if op is not None:
            _aten.impl(op, casting(op, dtype), "AutocastPrivateUse1")


def casting(op, dtype):
    def cast(t):
        wanted = t.is_emu and t.is_floating_point() and t.dtype != torch.float64
        return t.to(dtype or torch.get_autocast_dtype("emu")) if wanted else t

    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(KEY):
            return op(*each(cast, args), **kwargs)

    return kernel


register("AT_FORALL_LOWER_PRECISION_FP", None)
register("AT_FORALL_FP32", torch.float32)
register("AT_FORALL_FP32_SET_OPT_DTYPE", torch.float32)
