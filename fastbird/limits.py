"""The most that fastbird takes. Each lies well above real use, and is refused at once beyond it."""

HOURS_TO_PREDICT = 100  # in one file
SAMPLES_TO_SHARD = 2**31 - 64  # in one file: 18.6 hours at 32 kHz, where sizes outgrow 32 bits
CHANNELS = 64
SOURCE_RATES = range(2_000, 1_000_001)
CLASSES = 30_000
TABLE_BYTES = 256_000_000  # except for a scores table as `predict` writes it
