"""Side-by-side timings of fastbird and its peers. docs/speed.md has the method and the figures."""
