"""The pixels that `labkit encode` gives a VAE, for images and videos as people have them."""

import io

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, PngImagePlugin

from labkit.cli.handlers.encode import frames, image_file, pixels, video_file
from labkit.errors import InputError

COLOURS = np.array([[[200, 30, 40], [20, 220, 90]], [[16, 16, 16], [235, 235, 235]]], np.uint8)
PICTURE = COLOURS.repeat(16, 0).repeat(32, 1)  # 64x32, with a colour in each quarter
GREYS = np.array(Image.fromarray(PICTURE).convert("L"))


def read(reader, content, colours=3, multiple_px=1, group=None):
    """Levels from 0 to 255 as [frames, height, width, colours], and the notes."""
    with reader.opened(io.BytesIO(content)) as source:
        clip = torch.cat(list(pixels.pieces(source, pixels.Intake(colours, multiple_px, group))), 2)
    return (clip[0].permute(1, 2, 3, 0).numpy() + 1) * 127.5, source.notes


def saved(image, kind, **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def video(pictures, container="mp4", codec="libx264", layout="yuv420p", prepare=None, **colour):
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, 5)
        stream.height, stream.width, stream.pix_fmt = *pictures[0].shape[:2], layout
        if prepare:
            prepare(stream)
        for picture in pictures:
            frame = av.VideoFrame.from_ndarray(picture, "rgb24").reformat(format=layout, **colour)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def assert_quarters(levels, expected, tolerance):
    """Away from the edges, which a lossy format blurs."""
    assert levels.shape[:2] == expected.shape[:2]
    assert abs(levels - np.atleast_3d(expected))[8::16, 8::16].max() <= tolerance


RGB = Image.fromarray(PICTURE)
IMAGES = {
    "palette": (lambda: saved(RGB.quantize(4), "GIF"), PICTURE),
    "CMYK": (lambda: saved(RGB.convert("CMYK"), "JPEG", quality=100), PICTURE),
    "opaque alpha": (lambda: saved(RGB.convert("RGBA"), "WEBP", lossless=True), PICTURE),
    "grey": (lambda: saved(GREYS, "BMP"), GREYS),
    "16 bits": (lambda: saved(GREYS.astype("<u2") * 257, "PNG"), GREYS),
    "16 bits, big-endian": (lambda: saved((GREYS * np.uint16(256)).astype(">u2"), "TIFF"), GREYS),
    "16 bits in 32": (lambda: saved(GREYS.astype("<u2") * 257, "PPM"), GREYS),
    "floats": (lambda: saved(GREYS.astype(np.float32) / 255, "TIFF"), GREYS),
    "with a preview": (lambda: saved(RGB, "MPO", save_all=True, append_images=[RGB]), PICTURE),
}


@pytest.mark.parametrize("kind", IMAGES)
def test_every_mode_of_an_image_gives_its_colours(kind):
    content, expected = IMAGES[kind]
    (levels,), notes = read(image_file, content())
    assert_quarters(levels, expected, 3)
    assert not notes


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP"])
def test_an_image_is_turned_as_its_exif_says(kind):
    (exif := Image.Exif())[0x0112] = 6
    (levels,), _ = read(
        image_file, saved(RGB, kind, exif=exif, **{"quality": 100} if kind != "TIFF" else {})
    )
    assert_quarters(levels, np.rot90(PICTURE, -1), 4)


def test_alpha_is_dropped_with_a_note_unless_the_vae_takes_it():
    content = saved(np.dstack([PICTURE, GREYS]), "PNG")
    (levels,), notes = read(image_file, content)
    assert_quarters(levels, PICTURE, 0.01)
    assert notes == ["its transparency is dropped"]
    (levels,), notes = read(image_file, content, colours=4)
    assert_quarters(levels, np.dstack([PICTURE, GREYS]), 0.01)
    assert not notes
    assert (read(image_file, saved(RGB, "PNG"), colours=4)[0][..., 3] == 255).all()
    assert_quarters(read(image_file, content, colours=1)[0][0], GREYS, 0.51)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("GIF", {}), ("WEBP", {"lossless": True}), ("PNG", {}), ("PNG", {"default_image": True})],
)
def test_an_animation_is_a_clip(kind, options):
    shown = [RGB, ImageOps.mirror(RGB), ImageOps.flip(RGB)]
    content = saved(RGB, kind, save_all=True, append_images=shown[1:], **options)
    expected = np.stack(shown["default_image" in options :])
    assert abs(read(image_file, content)[0] - expected).max() < 0.01


def test_a_tiffs_further_pages_are_left_out_with_a_note():
    levels, notes = read(image_file, saved(RGB, "TIFF", save_all=True, append_images=[RGB]))
    assert len(levels) == 1 and notes == ["only the first of its 2 pages is encoded"]


def test_sides_are_cropped_around_the_centre_and_spare_frames_are_dropped():
    noise = np.random.default_rng(0).integers(0, 256, (7, 23, 37, 3), np.uint8)
    levels, notes = read(video_file, video(noise, "matroska", "ffv1", "bgr0"), 3, 8, 4)
    assert abs(levels - noise[:5, 3:19, 2:34]).max() < 0.01
    assert notes[0] == "cropped from 37x23 to 32x16" and "only 5 of its 7 frames" in notes[1]


@pytest.mark.parametrize("layout", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize(("matrix", "tag"), [("ITU709", 1), ("ITU601", 6)])
@pytest.mark.parametrize("is_full", [False, True])
def test_a_videos_range_matrix_and_depth(layout, matrix, tag, is_full):
    def prepare(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, 1 + is_full

    colour = {"dst_colorspace": matrix, "dst_color_range": 1 + is_full}
    content = video([PICTURE], "matroska", "ffv1", layout, prepare, **colour)
    assert_quarters(read(video_file, content)[0][0], PICTURE, 3)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_video_is_turned_as_a_player_turns_it(turns, is_mirrored):
    content = video(
        [PICTURE], prepare=lambda stream: stream.set_display_rotation(90 * turns, is_mirrored)
    )
    expected = np.rot90(PICTURE, turns)[:, :: -1 if is_mirrored else 1]
    assert_quarters(read(video_file, content)[0][0], expected, 12)


def noisy_video(container):
    return video(np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8), container)


BAD_SOURCES = {
    "not an image": (image_file, lambda: b"<html>Not found</html>"),
    "cut off or damaged": (image_file, lambda: saved(RGB, "JPEG")[:-30]),
    "not all from 0 to 1$": (image_file, lambda: saved(GREYS.astype(np.float32), "TIFF")),
    "needs sides of 8 or more": (image_file, lambda: saved(PICTURE[:7], "PNG")),
    "not a video that labkit reads, or it is cut": (video_file, lambda: noisy_video("mp4")[:-2000]),
    r"cut off at \d.\d s of 4.0 s": (video_file, lambda: noisy_video("matroska")[:5000]),
    "damaged near": (
        video_file,
        lambda: video([PICTURE] * 20, "avi", "rawvideo")[:30_000],
    ),
    "not a video": (video_file, lambda: b"ffconcat version 1.0\nfile other.mp4\n"),
    "change from 64x32 to 32x32": (
        video_file,
        lambda: video([PICTURE] * 3, "mpegts") + video([PICTURE[:, :32].copy()] * 3, "mpegts"),
    ),
}


@pytest.mark.parametrize("cause", BAD_SOURCES)
def test_a_bad_source_is_refused_with_its_cause(cause):
    reader, content = BAD_SOURCES[cause]
    with pytest.raises(InputError, match=cause):
        read(reader, content(), multiple_px=8)


def test_a_frame_above_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(frames, "MAX_PIXELS", 1000)
    for reader, content in {image_file: saved(RGB, "PNG"), video_file: video([PICTURE])}.items():
        with pytest.raises(InputError, match="64x32 is more than the limit of 1,000 pixels"):
            read(reader, content)


def test_damage_that_pillow_reads_past_gets_a_note():
    (exif := Image.Exif())[0x010E] = "a description that is stored after the tags"
    _, notes = read(image_file, saved(RGB, "PNG", exif=exif.tobytes()[:-20]))
    assert any("truncated" in note.lower() or "tag" in note.lower() for note in notes), notes
    no_frames = PngImagePlugin.PngInfo()
    no_frames.add(b"acTL", bytes(8))
    (levels,), notes = read(image_file, saved(RGB, "PNG", pnginfo=no_frames))
    assert_quarters(levels, PICTURE, 0.01)
    assert len(notes) == 1 and "Invalid APNG" in notes[0]
