"""The most that fastbird takes. Each lies well above real use, and is refused at once beyond it."""

HOURS_TO_PREDICT = 100  # in one file
SAMPLES_TO_SHARD = 2**31 - 64  # in one file: 18.6 hours at 32 kHz, where sizes outgrow 32 bits
CHANNELS = 64
SOURCE_RATES = range(2_000, 1_000_001)
CLASSES = 30_000
TABLE_BYTES = 256_000_000  # except for a scores table as `predict` writes it
SEASON_DAYS = 7_500  # in one summary
SAMPLE_RATES = 8_000, 500_000  # of a shard set or a model, in Hz
WINDOW_SAMPLES = 30_000_000
SHORTEST_HOP = 0.1  # seconds
FOLDS = 5
