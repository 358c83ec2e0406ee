from base64 import b64encode, encodebytes
from random import Random
from struct import pack

import pytest

from turnledger_domain.blocks import Media
from turnledger_domain.tokens import estimate_tokens
from turnledger_infrastructure.llm.media_costs import image_size, media_tokens

FORMATS = ["anthropic", "openai-chat", "openai-responses"]


def png(width, height):
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + pack(">II", width, height) + bytes(9)


def gif(width, height):
    return b"GIF89a" + pack("<HH", width, height) + bytes(4)


def jpeg(width, height):
    def frame(width, height):
        return b"\xff\xc2" + pack(">HBHH", 17, 8, height, width) + bytes(10)

    metadata = b"Exif\0\0\xff\xd8" + frame(16, 16) + bytes(40_000)
    segment = b"\xff\xe1" + pack(">H", len(metadata) + 2) + metadata
    return b"\xff\xd8" + segment + b"\xff" + frame(width, height)


def lossy_webp(width, height):
    return b"RIFF\0\0\0\0WEBPVP8 " + bytes(7) + b"\x9d\x01\x2a" + pack("<HH", width, height)


def lossless_webp(width, height):
    return b"RIFF\0\0\0\0WEBPVP8L\0\0\0\0\x2f" + pack("<I", width - 1 | height - 1 << 14)


def extended_webp(width, height):
    sides = (width - 1).to_bytes(3, "little") + (height - 1).to_bytes(3, "little")
    return b"RIFF\0\0\0\0WEBPVP8X" + bytes(8) + sides


def wav(seconds, rate):
    header = pack("<IHHIIHH", 16, 1, 1, rate, rate * 2, 2, 16)
    return b"RIFF\0\0\0\0WAVEfmt " + header + bytes(seconds * rate * 2)


def media(kind, content, media_type=None):
    return Media(kind, media_type, b64encode(content).decode())


IMAGES = [png, gif, jpeg, lossy_webp, lossless_webp, extended_webp]


@pytest.mark.parametrize("encode", [b64encode, encodebytes])
@pytest.mark.parametrize("image", IMAGES)
def test_an_images_size_is_read_from_its_header(image, encode):
    assert image_size(encode(image(1234, 567)).decode()) == (1234, 567)


@pytest.mark.parametrize(
    ("format", "size", "tokens"),
    [
        ("anthropic", (1000, 1000), 1334),
        ("anthropic", (2356, 1530), 4675),
        ("anthropic", (8000, 8000), 4784),
        ("openai-chat", (100, 100), 255),
        ("openai-chat", (1024, 1024), 1659),
        ("openai-responses", (8000, 8000), 2489),
    ],
)
def test_an_image_costs_by_its_pixels_and_never_by_its_bytes(format, size, tokens):
    assert media_tokens(media("image", png(*size)), format) == tokens
    assert media_tokens(media("image", png(*size) + bytes(1_000_000)), format) == tokens


def test_an_image_in_a_data_url_is_read_too():
    inline = media("image", png(300, 200))
    linked = Media("image", url=f"data:image/png;base64,{inline.data}")
    assert media_tokens(linked, "anthropic") == media_tokens(inline, "anthropic")


@pytest.mark.parametrize("format", FORMATS)
def test_an_image_that_cannot_be_read_costs_as_much_as_a_screenshot(format):
    unread = Media("image", url="https://example.com/a.png"), media("image", png(0, 0))
    screenshot = media_tokens(media("image", png(1920, 1080)), format)
    assert [media_tokens(image, format) for image in unread] == [screenshot] * 2


@pytest.mark.parametrize(("size", "pages"), [(500, 1), (490_000, 10)])
def test_a_pdf_costs_by_its_size(size, pages):
    pdf = media("document", b"%PDF-1.7\n" + bytes(size), "application/pdf")
    assert media_tokens(pdf, "anthropic") == pages * 3000


@pytest.mark.parametrize("media_type", ["text/plain", "application/json", None])
def test_a_text_document_costs_what_its_text_does(media_type):
    text = "请把发票迁移 to the new system. " * 40
    document = media("document", text.encode(), media_type)
    assert media_tokens(document, "openai-chat") == estimate_tokens(text)


def test_sound_costs_by_its_size_and_type():
    plain = media("audio", wav(10, 16_000), "audio/wav")
    packed = media("audio", bytes(80_000), "audio/mpeg")
    assert media_tokens(plain, "openai-chat") == media_tokens(packed, "openai-chat") == 321


def test_any_media_at_all_has_a_cost():
    random = Random(1)
    files = [image(640, 480) for image in IMAGES] + [wav(1, 100), b"%PDF-"]
    datas = [None, "", "=", "é", "not base64!", "\ud83d", "A"]
    for _ in range(300):
        content = bytearray(random.choice(files))
        content[random.randrange(min(len(content), 32))] = random.choice([0, 255, 77])
        datas.append(b64encode(content).decode()[: random.choice([random.randrange(60), None])])
    for data in datas:
        for kind in ("image", "document", "audio"):
            assert media_tokens(Media(kind, data=data), random.choice(FORMATS)) > 0
