"""Rendering the HTML pages, each of which needs no other file."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from fastbird.labels.taxonomy import Taxonomy


def render_page(template: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template).render(values)


def shown_name(label: str, taxonomy: Taxonomy) -> str:
    common = taxonomy[label].common if label in taxonomy else None
    return f"{common} ({label})" if common and common not in label else label


def data_address(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def image_address(image: Image.Image, form: str) -> str:
    content = io.BytesIO()
    image.save(content, form, quality=85)
    return data_address(content.getvalue(), f"image/{form}")
