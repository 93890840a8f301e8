import copy

import torch
from torch import nn

from fairdraw.nets.products import with_fast_products


def test_fast_products_give_pytorchs_values_and_gradients():
    torch.manual_seed(0)
    plain, found = nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 7, False)), []
    inputs = torch.randn(5, 3, 24).transpose(0, 1).requires_grad_()
    for network in (plain, with_fast_products(copy.deepcopy(plain))):
        outputs = network(inputs)
        gradients = torch.autograd.grad(outputs.square().sum(), [inputs, *network.parameters()])
        found.append((outputs, *gradients, network(inputs[:0])))
    torch.testing.assert_close(*found)
