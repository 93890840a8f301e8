import numpy as np
import torch
from transformers import Dinov2Config, Dinov2Model

from fairdraw.nets.features import ImageFeatures


def test_features_are_the_class_token_of_normalised_rgb(tmp_path):
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    network = Dinov2Model(config).eval()
    network.save_pretrained(tmp_path)
    grey = np.random.default_rng(0).uniform(-1, 1, (20, 1, 28, 28)).astype(np.float32)
    statistics = zip((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), strict=True)
    pixels = np.concatenate([(grey / 2 + 0.5 - mean) / sd for mean, sd in statistics], 1)
    expected = network(torch.tensor(pixels)).last_hidden_state[:, 0].detach()
    found = ImageFeatures(str(tmp_path), side=28, device="cpu")(grey)
    np.testing.assert_allclose(found, expected, atol=1e-4)
