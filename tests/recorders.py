from pathlib import Path


def with_chunk(path, kind, text):
    """GUANO follows a WAV's samples. An AudioMoth's comment comes before them, in a list."""
    content = text.encode() + b"\0" * (len(text.encode()) % 2)
    chunk = kind + len(content).to_bytes(4, "little") + content
    body = Path(path).read_bytes()[12:]
    if kind == b"ICMT":
        before = body.index(b"data")
        body = body[:before] + b"LIST" + (len(chunk) + 4).to_bytes(4, "little") + b"INFO" + chunk + body[before:]
    else:
        body += chunk
    Path(path).write_bytes(b"RIFF" + (len(body) + 4).to_bytes(4, "little") + b"WAVE" + body)
    return Path(path)
