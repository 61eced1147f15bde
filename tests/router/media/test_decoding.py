"""Files as people really have them, and files that must be refused."""

import io
import struct
import zlib

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from cluster.config.schema import MediaConfig
from cluster.errors import RequestError
from cluster.protocol.media import SAMPLE_RATE
from router.media.images import MAX_SENT_PIXELS, decode_image, fitted
from router.media.recordings import decode_audio, decode_video
from tests.pictures import clip_file, drawing, image_file, mp3_file, wav_file

LIMITS = MediaConfig()
RED = drawing("red", size=(96, 64))
COLOURS = {"red": (255, 0, 0), "lime": (0, 255, 0), "blue": (0, 0, 255)}
CLIP = clip_file([drawing(colour, None, (96, 64)) for colour in COLOURS])


def pixels(frame):
    return np.frombuffer(frame.rgb, np.uint8).reshape(frame.height, frame.width, 3).astype(int)


def distance(frame, picture):
    return np.abs(pixels(frame) - np.asarray(picture.convert("RGB"))).mean()


def colour_of(frame):
    return min(COLOURS, key=lambda name: np.abs(pixels(frame) - COLOURS[name]).mean())


def frames(file, fps=1, max_pixels=224 * 224, **limits):
    return list(decode_video(file, fps, max_pixels, MediaConfig(**limits)))


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *(("RGB", format) for format in ("PNG", "JPEG", "WEBP", "GIF")),
        *(("L", "PNG"), ("L", "JPEG"), ("1", "PNG"), ("LA", "PNG"), ("P", "PNG")),
        *(("CMYK", "JPEG"), ("RGBA", "WEBP")),
    ],
)
def test_each_format_and_mode_gives_the_picture(mode, format):
    picture = RED.convert(mode)
    assert distance(decode_image(image_file(picture, format), LIMITS), picture) < 5


def test_sixteen_bit_grey_is_not_clipped():
    grey = Image.fromarray(np.full((8, 8), 0x4000, np.uint16))
    assert set(decode_image(image_file(grey), LIMITS).rgb) == {0x40}


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF"])
def test_what_is_transparent_is_white(format):
    logo = Image.new("RGBA", (32, 32), (0, 0, 0, 0))
    logo.paste((0, 0, 0, 255), (0, 0, 16, 32))
    seen = pixels(decode_image(image_file(logo, format, lossless=True), LIMITS))
    assert (seen[:, :16].max(), seen[:, 16:].min()) == (0, 255)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(format):
    upright = drawing("blue", "triangle", (64, 96))
    exif = Image.Exif()
    exif[0x0112] = 6
    file = image_file(upright.rotate(90, expand=True), format, exif=exif)
    assert distance(decode_image(file, LIMITS), upright) < 5


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_is_read_as_pillow_reads_it(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = image_file(Image.frombytes("RGB", (3, 2), bytes(range(18))), exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert distance(decode_image(file, LIMITS), expected) == 0


def test_an_animation_gives_its_first_frame():
    file = image_file(RED, "GIF", save_all=True, append_images=[drawing("blue", size=RED.size)])
    assert distance(decode_image(file, LIMITS), RED) < 1


def test_a_cameras_photo_is_scaled_down():
    frame = decode_image(image_file(drawing(size=(3000, 2000)), "JPEG"), LIMITS)
    assert 0.99 * MAX_SENT_PIXELS < frame.width * frame.height <= MAX_SENT_PIXELS
    assert frame.width / frame.height == pytest.approx(1.5, abs=0.01)


@given(st.integers(1, 50_000), st.integers(1, 50_000), st.integers(1, 10**7))
def test_a_fitted_size_is_within_its_bound_and_never_larger(width, height, most):
    across, down = fitted(width, height, most)
    assert 1 <= across <= width
    assert 1 <= down <= height
    assert across * down <= most
    assert (across, down) == (width, height) or width * height > most


@pytest.mark.parametrize(("side", "words"), [(9000, "9000 x 9000"), (60_000, "more pixels")])
def test_too_many_pixels_are_refused_from_the_header(side, words):
    file = image_file(RED)
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    file = file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
    with pytest.raises(RequestError, match=words):
        decode_image(file, LIMITS)


@pytest.mark.parametrize("file", [b"<html>", image_file(RED, "TIFF"), wav_file()], ids=len)
def test_another_kind_of_file_is_no_image(file):
    with pytest.raises(RequestError, match="not a PNG, JPEG, WebP or GIF"):
        decode_image(file, LIMITS)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_half_an_image_is_refused(format):
    file = image_file(drawing(), format)
    with pytest.raises(RequestError, match="damaged or incomplete"):
        decode_image(file[: len(file) * 2 // 3], LIMITS)


@pytest.mark.parametrize(
    ("decode", "file"),
    [
        *((decode_image, image_file(RED, format)) for format in ("PNG", "JPEG", "WEBP", "GIF")),
        (decode_audio, wav_file(seconds=0.01)),
        (decode_audio, mp3_file(seconds=0.1)),
        (lambda file, _: frames(file), CLIP),
    ],
    ids=["png", "jpeg", "webp", "gif", "wav", "mp3", "mp4"],
)
@given(st.data())
def test_a_damaged_file_is_decoded_or_refused(decode, file, data):
    damaged = bytearray(file)
    for _ in range(3):
        damaged[data.draw(st.integers(0, len(file) - 1))] = data.draw(st.integers(0, 255))
    try:
        outcome = decode(bytes(damaged), MediaConfig(max_pixels=10**6))
    except RequestError as error:
        outcome = "\n" not in str(error)
    assert outcome


@pytest.mark.parametrize(
    "file",
    [wav_file(), wav_file(rate=44_100, channels=2), wav_file(rate=8000), mp3_file()],
    ids=len,
)
def test_sound_keeps_its_pitch_length_and_loudness(file):
    samples = np.frombuffer(decode_audio(file, LIMITS), "<f4")
    assert len(samples) == pytest.approx(SAMPLE_RATE, rel=0.01)
    assert np.abs(np.fft.rfft(samples, SAMPLE_RATE)).argmax() == 440
    assert samples.std() == pytest.approx(0.5 / 2**0.5, rel=0.1)


def test_sound_past_its_length_is_refused():
    assert decode_audio(wav_file(seconds=2), MediaConfig(max_seconds=2))
    with pytest.raises(RequestError, match="max_seconds"):
        decode_audio(wav_file(seconds=2.1), MediaConfig(max_seconds=2))


@pytest.mark.parametrize(
    ("fps", "colours"),
    [
        (1, "red lime blue"),
        (2, "red red lime lime blue blue"),
        (0.5, "red blue"),
        (0.01, "red"),
    ],
)
def test_frames_are_sampled_at_the_rate_asked_for(fps, colours):
    assert [colour_of(frame) for frame in frames(CLIP, fps)] == colours.split()


def test_frames_are_scaled_down_and_never_up():
    assert {(f.width, f.height) for f in frames(CLIP, max_pixels=48 * 32)} == {(48, 32)}
    assert {(f.width, f.height) for f in frames(CLIP)} == {(96, 64)}


def test_a_phones_video_is_turned_upright():
    upright = drawing("blue", "triangle", (64, 96))
    (frame,) = frames(clip_file([upright.rotate(-90, expand=True)], rotation=90))
    assert distance(frame, upright) < 8


def test_an_animated_gif_is_a_video():
    first, *rest = (drawing(colour, None, (32, 32)) for colour in COLOURS)
    file = image_file(first, "GIF", save_all=True, append_images=rest, duration=1000)
    assert [colour_of(frame) for frame in frames(file)] == list(COLOURS)


def test_a_video_that_was_cut_short_is_refused(tmp_path):
    whole = tmp_path / "streamable.mp4"
    with (
        av.open(io.BytesIO(CLIP)) as source,
        av.open(whole, "w", options={"movflags": "faststart"}) as copy,
    ):
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                copy.mux(packet)
    with av.open(whole) as copy:
        halfway = list(copy.demux())[12].pos
    assert len(frames(whole.read_bytes())) == 3
    for file in whole.read_bytes()[:halfway], CLIP[: len(CLIP) // 2]:
        with pytest.raises(RequestError, match="whole"):
            frames(file)


@pytest.mark.parametrize("limit", [{"max_frames": 2}, {"max_seconds": 2}, {"max_pixels": 6000}])
def test_a_video_past_a_limit_gives_no_frame(limit):
    assert len(frames(CLIP, max_frames=3, max_seconds=3, max_pixels=96 * 64)) == 3
    with pytest.raises(RequestError, match=next(iter(limit))):
        next(decode_video(CLIP, 1, 1000, MediaConfig(**limit)))


def test_a_file_without_the_track_is_refused():
    with pytest.raises(RequestError, match="no sound track"):
        decode_audio(CLIP, LIMITS)
    with pytest.raises(RequestError, match="known codec"):
        frames(CLIP.replace(b"avc1", b"zzzz").replace(b"avcC", b"zzzz"))
    with pytest.raises(RequestError, match="not a whole MP4"):
        frames(wav_file())


def test_a_playlist_does_not_open_the_file_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.wav").write_bytes(wav_file())
    with pytest.raises(RequestError, match="not a whole WAV"):
        decode_audio(b"ffconcat version 1.0\nfile own.wav\n", LIMITS)
