import pytest
import torch

from fairdraw.nets.catalogue import build_network
from fairdraw.nets.cost import count_flops
from fairdraw.nets.unet import UNet, UNetConfig


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"resnet_time_scale_shift": "scale_shift", "num_class_embeds": 3},
        {"resnet_time_scale_shift": "scale_shift", "attn_norm_num_groups": 4},
        {"add_attention": False},
        {"downsample_padding": 0, "flip_sin_to_cos": False, "freq_shift": 1, "layers_per_block": 2},
        {"block_out_channels": (32, 64), "attention_head_dim": None, "time_embedding_dim": 40},
        {"block_out_channels": (12, 20), "norm_num_groups": 4, "attention_head_dim": 4},
    ],
)
def test_outputs_and_gradients_equal_diffusers(stock_unet, options):
    theirs = stock_unet(**options)
    ours = UNet(UNetConfig.from_diffusers(theirs.config)).eval()
    ours.load_state_dict(theirs.state_dict())
    images, times = torch.randn(9, 3, 16, 16), 999 * torch.rand(9)
    classes = torch.arange(9) % 3 if "num_class_embeds" in options else None

    found, expected = ours(images, times, classes), theirs(images, times, classes).sample
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    with torch.no_grad():
        torch.testing.assert_close(ours(images, times, classes), expected, atol=1e-4, rtol=0)
    found.square().mean().backward()
    expected.square().mean().backward()
    for name, weight in ours.named_parameters():
        torch.testing.assert_close(
            weight.grad, theirs.get_parameter(name).grad, atol=1e-5, rtol=1e-3
        )


@pytest.mark.parametrize(
    "options", [{"act_fn": "gelu"}, {"down_block_types": ["SkipDownBlock2D"] * 2}, {"new": 1}]
)
def test_other_variants_are_left_to_diffusers(stock_unet, options):
    assert UNetConfig.from_diffusers({**stock_unet().config, **options}) is None


def test_flops_equal_pytorchs_count():
    from torch.utils.flop_counter import FlopCounterMode

    network = build_network({"kind": "mlp", "config": {"dimensions": 5, "width": 16, "layers": 2}})
    # PyTorch does not count oneDNN's product, which is for float32.
    network, inputs = network.double(), (torch.zeros(3, 5).double(), torch.zeros(3))
    with FlopCounterMode(display=False) as counter:
        network(*inputs)
    assert count_flops(network, *inputs) == counter.get_total_flops()
