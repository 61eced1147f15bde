"""Simple pictures, clips and sounds: as files that a client sends, and as a replica gets them."""

import base64
import hashlib
import io
import wave

import av
import numpy as np
from PIL import Image, ImageDraw

from cluster.protocol.media import SAMPLE_RATE, Frame, Media


def drawing(colour="red", shape="circle", size=(224, 224)):
    """A circle, a square or a triangle on white. The shape None fills the picture."""
    picture = Image.new("RGB", size, "white" if shape else colour)
    x, y, radius = size[0] / 2, size[1] / 2, min(size) * 0.35
    box = (x - radius, y - radius, x + radius, y + radius)
    pen = ImageDraw.Draw(picture)
    if shape == "circle":
        pen.ellipse(box, colour)
    elif shape == "square":
        pen.rectangle(box, colour)
    elif shape == "triangle":
        pen.polygon([(x, box[1]), box[2:], (box[0], box[3])], colour)
    return picture


def tone(hertz=440, seconds=1.0, rate=SAMPLE_RATE):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype("<f4")


def image_file(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def clip_file(pictures, rate=8, rotation=0):
    """An MP4 that shows each picture for a second. Players turn it left by `rotation` degrees."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=rate, options={"preset": "veryfast"})
        stream.width, stream.height = pictures[0].size
        if rotation:
            stream.set_display_rotation(rotation)
        for picture in pictures:
            for _ in range(rate):
                container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
    return file.getvalue()


def wav_file(hertz=440, seconds=1.0, rate=SAMPLE_RATE, channels=1):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((channels, 2, rate, 0, "NONE", ""))
        samples = (tone(hertz, seconds, rate) * 32767).astype("<i2")
        sound.writeframes(samples.repeat(channels).tobytes())
    return file.getvalue()


def mp3_file(hertz=440, seconds=1.0, rate=44_100):
    file = io.BytesIO()
    with av.open(file, "w", format="mp3") as container:
        stream = container.add_stream("libmp3lame", rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone(hertz, seconds, rate)[None], "fltp", "mono")
        frame.sample_rate = rate
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def in_base64(file):
    return base64.b64encode(file).decode()


def data_url(file, media_type="image/png"):
    return f"data:{media_type};base64,{in_base64(file)}"


def image_media(picture):
    return Media("image", _digest("image", picture.size, picture.tobytes()), (_frame(picture),))


def video_media(pictures, fps=1.0):
    digest = _digest("video", fps, [(picture.size, picture.tobytes()) for picture in pictures])
    return Media("video", digest, tuple(map(_frame, pictures)), fps)


def audio_media(hertz=440, seconds=1.0):
    return Media("audio", _digest("audio", hertz, seconds), samples=tone(hertz, seconds).tobytes())


def _frame(picture):
    return Frame(*picture.size, picture.tobytes())


def _digest(*content):
    return hashlib.sha256(repr(content).encode()).hexdigest()


def pdf_file(*texts):
    """A page for each text. An empty one has a drawing alone, as a scan does."""
    pages = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(texts)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{pages}]/Count {len(texts)}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    for text in texts:
        drawn = f"BT /F 24 Tf 20 100 Td ({text}) Tj ET" if text else "20 20 99 99 re f"
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 400 200]/Contents {len(objects) + 2} 0 R"
            "/Resources<</Font<</F 3 0 R>>>>>>",
            f"<</Length {len(drawn)}>>stream\n{drawn}\nendstream",
        ]
    body = "".join(f"{n} 0 obj\n{each}\nendobj\n" for n, each in enumerate(objects, start=1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()
