"""From trained runs to models that run without torch."""
