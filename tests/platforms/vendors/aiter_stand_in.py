"""Stands in for aiter: its norms as AMD documents them, within the limits of their fast kernels."""

from collections import Counter

import torch
import torch.distributed as dist

calls = Counter()


def _check(name, x, *operands):
    calls[name] += 1
    assert x.ndim == 2 and x.numel() and x.shape[1] <= 8192 and x.stride(1) == 1
    assert x.dtype in (torch.float16, torch.bfloat16)
    for operand in operands:
        assert (operand.dtype, operand.device) == (x.dtype, x.device) and operand.is_contiguous()
        assert operand.shape in (x.shape, x.shape[1:])
    assert not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *operands)))


def _scaled(x, weight, epsilon):
    return x / (x.pow(2).mean(1, keepdim=True) + epsilon).sqrt() * weight.float()


def rmsnorm2d_fwd(input, weight, epsilon):
    _check("rmsnorm2d_fwd", input, weight)
    return _scaled(input.float(), weight, epsilon).to(input.dtype)


def rmsnorm2d_fwd_with_add(out, input, residual_in, residual_out, weight, epsilon, /):
    _check("rmsnorm2d_fwd_with_add", input, out, residual_in, residual_out, weight)
    total = input.float() + residual_in.float()
    residual_out.copy_(total)
    out.copy_(_scaled(total, weight, epsilon))


def layernorm2d_fwd(input, weight, bias, epsilon=1e-5):
    _check("layernorm2d_fwd", input, weight, bias)
    centered = input.float() - input.float().mean(1, keepdim=True)
    return (_scaled(centered, weight, epsilon) + bias.float()).to(input.dtype)


class EarlyAllreduce:
    """`CustomAllreduce` as of v0.1.10."""

    #: Bytes of device memory, by every communicator so far.
    allocated = 0

    def __init__(self, group, device, max_size=1 << 30):
        assert dist.get_backend(group) != "nccl" and group.size() in (2, 4, 6, 8)
        self.group, self.max_size = group, max_size
        EarlyAllreduce.allocated += 3 * max_size

    def custom_fused_ar_rms(self, input, residual_inp, weight, eps):
        if input.nbytes % 16 or input.nbytes > self.max_size // 2:
            return None
        _check("custom_fused_ar_rms", input, residual_inp, weight)
        assert self.group.size() != 6, "the fused kernel has no case for six ranks"
        assert input.shape[1] % 512 == 0, "the fused kernel takes rows in whole KiB"
        total = input.float()
        self.group.allreduce([total]).wait()
        total += residual_inp
        return _scaled(total, weight, eps).to(input.dtype), total.to(input.dtype)


class CustomAllreduce(EarlyAllreduce):
    def custom_fused_ar_rms(self, input, residual_inp, weight, eps, use_1stage):
        assert use_1stage is False
        return super().custom_fused_ar_rms(input, residual_inp, weight, eps)
