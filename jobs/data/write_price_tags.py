"""Draws the model-written price tags that jobs/price_tags.yaml reads."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

TAGS = [("Apples", 3, "red"), ("Honey", 12, "yellow"), ("Olive oil", 25, "green")]


def tag(product: str, price: int, colour: str) -> Image.Image:
    picture = Image.new("RGB", (400, 300), "white")
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(56)
    draw.rounded_rectangle((20, 20, 380, 280), 30, colour)
    draw.rectangle((50, 60, 350, 240), "white")
    draw.text((200, 110), product, "black", font, "mm")
    draw.text((200, 190), f"${price}", "black", font, "mm")
    return picture


if __name__ == "__main__":
    folder = Path(__file__).with_name("price_tags")
    folder.mkdir(exist_ok=True)
    for number, each in enumerate(TAGS, 1):
        tag(*each).save(folder / f"{number}.png", optimize=True)
    names = "".join(f"{number}.png\n" for number in range(1, len(TAGS) + 1))
    (folder / "tags.csv").write_text(f"photo\n{names}")
