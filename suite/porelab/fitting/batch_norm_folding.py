"""Batch normalization folding, which speeds up inference."""

import copy
from itertools import pairwise

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval


def fold_batch_norm[M: nn.Module](network: M) -> M:
    """Return an inference copy of `network` with each batch normalization folded into the preceding convolution."""
    network = copy.deepcopy(network).eval()
    for block in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for index, (conv, norm) in enumerate(pairwise(list(block))):
            if (
                type(conv) in (nn.Conv2d, nn.ConvTranspose2d)
                and type(norm) is nn.BatchNorm2d
                and norm.track_running_stats
            ):
                block[index] = fuse_conv_bn_eval(conv, norm, isinstance(conv, nn.ConvTranspose2d))  # type: ignore[type-var]
                block[index + 1] = nn.Identity()
    return network
