"""From scores to metrics, thresholds, detections and clips."""
