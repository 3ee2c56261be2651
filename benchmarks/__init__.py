"""Speed and memory benchmarks, each beside the library that it is compared with."""
