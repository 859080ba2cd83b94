import pytest

from fastbird.audio.clock import clock_in_name, clock_of
from tests.helpers import tone, write_audio
from tests.recorders import with_chunk


@pytest.mark.parametrize(
    ("name", "clock"),
    [
        ("20240501_050000.WAV", "2024-05-01T05:00:00"),
        ("243B1F026488F56E_20240501_050000.WAV", "2024-05-01T05:00:00"),
        ("5E90A4D4.WAV", "2020-04-10T16:54:44+00:00"),
        ("S4A03895_0+1_20190522_233000.wav", "2019-05-22T23:30:00"),
        ("SM3__0__20190522$233000.wav", "2019-05-22T23:30:00"),
        ("SwiftOne_20210101_050000_-0500.wav", "2021-01-01T05:00:00-05:00"),
        ("Swift01_20210101_050000(+0530).wav", "2021-01-01T05:00:00+05:30"),
        ("20240501T050000+1000_REC [-27.4 153.0].wav", "2024-05-01T05:00:00+10:00"),
        ("S20240501T050000.250000-0330_E20240501T060000.000000-0330.wav", "2024-05-01T05:00:00.250000-03:30"),
        ("20240501T050000Z.flac", "2024-05-01T05:00:00+00:00"),
        ("20240501_050000_Zone2.wav", "2024-05-01T05:00:00"),
        ("20240501_050000-0001.wav", "2024-05-01T05:00:00"),
        ("0.900_1_20240501_050000_65.0s_70.0s.wav", "2024-05-01T05:01:05"),
        ("19700101_000500.WAV", None),
        ("20241301_050000.wav", None),
        ("58123456.wav", None),
        ("20240501_050000/XC123456.ogg", None),
    ],
)
def test_names(name, clock):
    assert clock_in_name(name) == clock


@pytest.mark.parametrize(
    ("kind", "text", "clock"),
    [
        (b"ICMT", "Recorded at 05:00:00 02/05/2024 (UTC) by AudioMoth", "2024-05-02T05:00:00+00:00"),
        (b"ICMT", "Recorded at 05:00:00 02/05/2024 (UTC-3:30) by AudioMoth", "2024-05-02T05:00:00-03:30"),
        (b"ICMT", "Recorded at 05:00:00.500 02/05/2024 (UTC+12) by", "2024-05-02T05:00:00.500000+12:00"),
        (b"ICMT", "Recorded at 00:05:00 01/01/1970 (UTC) by AudioMoth", None),
        (b"guan", "GUANO|Version:1.0\nTimestamp:2024-05-02 05:00:00-4:00", "2024-05-02T05:00:00-04:00"),
        (b"guan", "Note: a\nb\nSamplerate: x\nTimestamp: 2024-05-02T05:00:00", "2024-05-02T05:00:00"),
        (b"guan", "Timestamp: 2024-05-02T05:00:00.5-04:00", "2024-05-02T05:00:00.500000-04:00"),
        (b"guan", "Timestamp: 2024-05-02T05:00:00+60", "2020-01-01T00:00:00"),
        (b"guan", "Timestamp: soon", "2020-01-01T00:00:00"),
    ],
)
def test_metadata_comes_before_the_name(kind, text, clock):
    path = write_audio("20200101_000000.wav", tone(0.1), subtype="FLOAT")
    assert clock_of(with_chunk(path, kind, text)) == clock
