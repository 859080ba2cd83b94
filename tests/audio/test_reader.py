from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from fastbird.audio.reader import AudioFile
from fastbird.errors import UnreadableAudioError
from tests.helpers import RATE, flip_bit, tone, write_audio


def read(path, **options):
    return AudioFile(Path(path), RATE, **options).read()


@pytest.mark.parametrize(
    ("name", "subtype", "tolerance"),
    [
        *(("a.wav", subtype, 1e-3) for subtype in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
        ("a.wav", "PCM_U8", 0.02),
        ("a.rf64", "PCM_16", 1e-3),
        ("a.aiff", "PCM_16", 1e-3),
        ("a.flac", "PCM_24", 1e-3),
        ("a.ogg", "VORBIS", 0.05),
        ("a.ogg", "OPUS", 0.05),
        ("a.mp3", "MPEG_LAYER_III", 0.05),
    ],
)
def test_formats_come_out_mono_at_the_right_rate_level_and_time(name, subtype, tolerance):
    source = tone(7, 440, rate=48_000)
    samples = read(write_audio(name, np.stack([1.5 * source, 0.5 * source], axis=1), 48_000, subtype=subtype))
    assert samples.dtype == np.float32 and len(samples) == 7 * RATE
    np.testing.assert_allclose(samples[2000:-2000], tone(7, 440)[2000:-2000], atol=tolerance)


@pytest.mark.parametrize("channels", [3, 8, 12])
@pytest.mark.parametrize("name", ["a.wav", "a.ogg"])
def test_many_channels(name, channels):
    samples = read(write_audio(name, np.stack([tone(1)] * channels, axis=1)))
    np.testing.assert_allclose(samples[2000:-2000], tone(1)[2000:-2000], atol=0.15)


def test_sound_above_the_new_band_does_not_alias():
    samples = read(write_audio("bat.wav", tone(1, 20_000, rate=250_000), 250_000, subtype="FLOAT"))
    assert np.abs(samples[2000:-2000]).max() < 1e-4


def test_opposite_channels_do_not_cancel_and_a_channel_can_be_chosen():
    path = write_audio("a.wav", np.stack([tone(1), -tone(1)], axis=1), subtype="FLOAT")
    np.testing.assert_array_equal(read(path), tone(1))
    np.testing.assert_array_equal(read(path, channel=2), -tone(1))
    with pytest.raises(UnreadableAudioError, match="no channel 3"):
        read(path, channel=3)


@pytest.mark.parametrize(("size", "is_partial"), [(0, False), (2**31 - 1, False), (2**32 - 1, False), (3 << 30, True)])
def test_a_wav_whose_header_gives_no_size_is_read_whole(size, is_partial):
    content = bytearray(write_audio("a.wav", tone(3)).read_bytes())
    content[4:8] = content[40:44] = size.to_bytes(4, "little")
    Path("a.wav").write_bytes(content)
    audio = AudioFile(Path("a.wav"), RATE)
    assert len(audio.read()) == 3 * RATE and bool(audio.damage) == is_partial


@pytest.mark.parametrize("tag", [b"", b"ID3\x03\x00\x00\x00\x00\x08\x00" + bytes(1024), b"TAG" + bytes(125)])
def test_joined_mp3s_are_read_whole_even_if_their_rates_differ(tag):
    parts = [write_audio(f"{rate}.mp3", tone(3, rate=rate), rate).read_bytes() for rate in (44_100, 32_000)]
    Path("joined.mp3").write_bytes(tag.join(parts))
    audio = AudioFile(Path("joined.mp3"), RATE)
    assert len(audio.read()) / RATE == pytest.approx(6, abs=0.2)
    assert audio.damage is None


@pytest.mark.parametrize("name", ["a.flac", "a.ogg"])
def test_damage_never_shifts_what_follows_in_time(name):
    source = np.random.default_rng(0).uniform(-0.5, 0.5, 20 * RATE)
    whole = read(write_audio(name, source))
    flip_bit(name, Path(name).stat().st_size // 2)
    audio = AudioFile(Path(name), RATE)
    samples = audio.read()
    assert audio.damage and len(samples) == len(whole)
    assert 0.9 < (samples == whole).mean() < 1


def test_an_mp3_with_a_hole_is_read_on_at_about_the_right_time():
    content = bytearray(write_audio("a.mp3", np.random.default_rng(0).uniform(-0.5, 0.5, 20 * RATE)).read_bytes())
    content[40_000:49_000] = bytes(9000)
    Path("a.mp3").write_bytes(content)
    audio = AudioFile(Path("a.mp3"), RATE)
    assert len(audio.read()) / RATE == pytest.approx(20, abs=0.1) and audio.damage


@pytest.mark.parametrize("name", ["a.flac", "a.wav", "a.aiff", "a.rf64", "a.ogg", "a.mp3"])
@pytest.mark.parametrize("kept", [0.5, 0.512, 0.9])
def test_a_truncated_file_is_partial(name, kept):
    content = write_audio(name, np.random.default_rng(0).uniform(-0.5, 0.5, 20 * RATE)).read_bytes()
    whole, cut = AudioFile(Path(name), RATE), AudioFile(Path(name), RATE)
    whole.read()
    Path(name).write_bytes(content[: 44 + int(kept * (len(content) - 44))])
    assert len(cut.read()) / RATE == pytest.approx(20 * kept, abs=0.7)
    assert cut.damage and not whole.damage


def test_m4a_with_cover_art_and_the_wrong_extension():
    with av.open("song.MP3", "w", format="mp4") as container:
        sound, cover = (
            container.add_stream("aac", RATE, layout="mono"),
            container.add_stream("mjpeg", width=16, height=16),
        )
        cover.pix_fmt = "yuvj420p"
        frame = av.AudioFrame.from_ndarray(tone(2)[None], "fltp", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        picture = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
        container.mux([*cover.encode(picture), *cover.encode(), *sound.encode(frame), *sound.encode()])
    audio = AudioFile(Path("song.MP3"), RATE)
    np.testing.assert_allclose(audio.read()[4000:60_000], tone(2)[4000:60_000], atol=0.05)
    assert not audio.damage


def test_a_vbr_mp3_without_its_xing_header_is_read_whole():
    source = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 2 * RATE), tone(18, level=0.01)])
    content = write_audio("a.mp3", source, bitrate_mode="VARIABLE", compression_level=0.5).read_bytes()
    assert b"Xing" in content
    Path("a.mp3").write_bytes(content[content.index(content[:2], 100) :])
    audio = AudioFile(Path("a.mp3"), RATE)
    assert len(audio.read()) / RATE == pytest.approx(20, abs=0.1) and not audio.damage


@pytest.mark.parametrize("rate", [8_000, 500_000])
def test_the_lowest_and_the_highest_rate(rate):
    np.testing.assert_allclose(
        read(write_audio("a.wav", tone(1, rate=rate), rate))[999:-999], tone(1)[999:-999], atol=1e-3
    )


@pytest.mark.parametrize(("name", "remedy"), [("20240501_050000T.WAV", "expand it"), ("night.w4v", "vendor's tool")])
def test_triggered_and_vendor_files_say_what_to_do(name, remedy):
    write_audio(name, tone(1), format="WAV")
    with pytest.raises(UnreadableAudioError, match=remedy):
        read(name)
    assert len(read(write_audio("NIGHT.WAV", tone(1)))) == RATE


@pytest.mark.parametrize("left", [0, -1], ids=["right only", "opposite"])
def test_a_call_survives_the_mix_to_mono_over_each_channels_own_noise(left):
    channels = np.random.default_rng(0).normal(0, 0.05, (RATE, 2)) + tone(1, level=0.2)[:, None] * [left, 1]
    assert np.abs(np.fft.rfft(read(write_audio("a.wav", channels))))[1000] / (RATE / 2) > 0.09


def test_nan_playlists_and_headers_alone_are_refused():
    write_audio("nan.wav", np.full(100, np.nan), subtype="FLOAT")
    write_audio("header.wav", np.zeros(0))
    write_audio("secret.wav", tone(1))
    Path("list.wav").write_text("ffconcat version 1.0\nfile secret.wav\n")
    for name in ("nan.wav", "header.wav", "list.wav", "missing.wav"):
        with pytest.raises(UnreadableAudioError):
            read(name)


def test_tags_in_a_windows_encoding_do_not_matter():
    with soundfile.SoundFile("tagged.wav", "w", RATE, 1) as file:
        file.artist = "Andre_"
        file.write(np.full(RATE, 0.5))
    Path("tagged.wav").write_bytes(Path("tagged.wav").read_bytes().replace(b"Andre_", b"Andr\xe9\xff"))
    assert read("tagged.wav").tolist() == [0.5] * RATE


def test_audio_beyond_a_stale_wav_header_is_read_and_a_tag_there_is_not():
    whole, first = (write_audio("a.wav", tone(seconds)).read_bytes() for seconds in (3, 1))
    for content, seconds in ((first + whole[len(first) :], 3), (first + b"ID3" + whole, 1), (first + bytes(99_999), 1)):
        Path("a.wav").write_bytes(content)
        audio = AudioFile(Path("a.wav"), RATE)
        np.testing.assert_allclose(audio.read(), tone(seconds), atol=1e-4)
        assert not audio.damage


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_big_endian_wav_is_refused(subtype):
    with pytest.raises(UnreadableAudioError, match="endian"):
        AudioFile(write_audio("a.wav", tone(1), subtype=subtype, endian="BIG"), RATE).read()


def test_rf64_with_a_stale_size_is_read_whole():
    whole, first = (write_audio("a.wav", tone(seconds), format="RF64").read_bytes() for seconds in (3, 1))
    for content in (whole, first + whole[len(first) :]):
        Path("a.wav").write_bytes(content)
        audio = AudioFile(Path("a.wav"), RATE)
        assert len(audio.read()) == 3 * RATE and not audio.damage
