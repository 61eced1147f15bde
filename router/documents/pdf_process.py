"""Reads a PDF from standard input, and writes its pages as JSON.

It runs as a process of its own: PDFium is not thread-safe, and a file can make it crash, run for
hours or take any memory.
"""

import base64
import io
import json
import resource
import sys

import pypdfium2

MAX_MEMORY = 1024**3
MAX_CHARACTERS = 8_000_000
PAGE_SIDE = 1344  # Pixels, at which 10-point type on an A4 page can be read.


def read(file: bytes, max_pages: int, pictures: int) -> dict[str, object]:
    try:
        document = pypdfium2.PdfDocument(file)
        if len(document) > max_pages:
            return {"error": f"has more than {max_pages} pages (media.max_pages)."}
        texts, images, room = [], [], MAX_CHARACTERS
        for number, page in enumerate(document):
            texts.append(page.get_textpage().get_text_bounded().replace("\r\n", "\n").strip())
            if (room := room - len(texts[-1])) < 0:
                return {"error": f"has more than {MAX_CHARACTERS} characters."}
            if number < pictures:
                images.append(_picture(page))
            page.close()
    except pypdfium2.PdfiumError as error:
        locked = "password" in str(error)
        return {"error": "needs a password." if locked else "is a damaged or incomplete PDF."}
    return {"texts": texts, "images": images}


def _picture(page: pypdfium2.PdfPage) -> str:
    file = io.BytesIO()
    page.render(scale=PAGE_SIDE / max(page.get_size())).to_pil().save(file, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    json.dump(read(sys.stdin.buffer.read(), *map(int, sys.argv[1:])), sys.stdout)
