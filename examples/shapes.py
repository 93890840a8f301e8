"""Train on a folder of images, evaluate on others, and hand the model to diffusers.

Run as `python examples/shapes.py [FOLDER [MINUTES]]`. It draws its own images; to use yours, put
them in the folders `train` and `test` in FOLDER first.
"""

import random
import sys
from pathlib import Path

import torch
from diffusers import DDIMPipeline
from PIL import Image, ImageDraw

from fairdraw.diffusion import evaluate, export, sample, train

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "shapes")
minutes, rng = float(sys.argv[2]) if len(sys.argv) > 2 else 2, random.Random(0)

for part, count in (("train", 2000), ("test", 200)) if not (folder / "train").exists() else ():
    (folder / part).mkdir(parents=True)
    for index in range(count):
        image = Image.new("RGB", (96, 96), "white")
        circle = rng.uniform(36, 60), rng.uniform(36, 60), rng.uniform(20, 34)
        colour = rng.choice(["crimson", "teal", "orange", "navy"])
        ImageDraw.Draw(image).regular_polygon(circle, rng.choice([3, 4, 30]), fill=colour)
        image.resize((16, 16)).save(folder / part / f"{index}.png")

# No stock pipeline takes classes, so subfolders are ignored.
run = train(folder / "train", folder / "run", minutes=minutes, classes=False).run
sample(run, folder / "samples.png", count=64, seed=0)

found = evaluate(
    run,
    folder / "test",
    folder / "report.html",
    count=100,
    features="pixels",
    measures=["bound", "quality", "copying"],
)
for measure in found.measures.values():
    print(f"{measure.measure}: {measure.estimate:.3g} ± {measure.se:.2g}")

pipeline = DDIMPipeline.from_pretrained(export(run, folder / "pipeline").out)
(image,) = pipeline(generator=torch.manual_seed(0), num_inference_steps=20).images
image.save(folder / "from-diffusers.png")
print(f"See samples.png, report.html and from-diffusers.png in {folder}.")
