"""Names what pictures show, with a pretrained classifier."""

import argparse
from pathlib import Path

from PIL import Image, ImageDraw
from transformers import pipeline


def draw_a_clock() -> Image.Image:
    picture = Image.new("RGB", (224, 224), "gray")
    pen = ImageDraw.Draw(picture)
    pen.ellipse((22, 22, 202, 202), "white", "black", 6)
    for hour in range(12):
        pen.arc((32, 32, 192, 192), 30 * hour - 2, 30 * hour + 2, "black", 14)
    pen.line((75, 88, 112, 112, 165, 72), "black", 5)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="*", type=Path, help="by default, a drawing of a clock")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name or a folder")
    parser.add_argument("--device", default="tpu")
    parser.add_argument("--batch", type=int, default=8)
    options = parser.parse_args()

    pictures: dict[str, Image.Image] = {str(path): Image.open(path) for path in options.pictures}
    pictures = pictures or {"a drawing": draw_a_clock()}
    classify = pipeline("image-classification", options.model, device=options.device)
    results = classify(list(pictures.values()), batch_size=options.batch, top_k=3)
    for name, guesses in zip(pictures, results, strict=True):
        print(f"{name}:", "; ".join(f"{guess['label']} {guess['score']:.0%}" for guess in guesses))


if __name__ == "__main__":
    main()
