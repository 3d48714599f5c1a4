"""Text as users' editors save it, with any byte-order mark, width and line ends."""

import codecs


def decode_text(raw: bytes) -> str:
    """Decode UTF-8, or a wide encoding such as PowerShell's. Raises `UnicodeDecodeError`."""
    return plain_text(raw.decode(wide_encoding(raw) or "utf-8"))


def wide_encoding(raw: bytes) -> str | None:
    """Recognise UTF-16 and UTF-32: by a byte-order mark, or else by the zeros that pad ASCII."""
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):  # one begins as UTF-16's does
        return "utf-32"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in raw[:2]:
        for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
            if raw.decode(encoding, errors="replace").isascii():
                return encoding
    return None


def plain_text(text: str) -> str:
    """Drop a text's byte-order mark, and end its lines in LF."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n")
