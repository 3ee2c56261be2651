"""The stages, and the two engines that schedule them. The only package that imports Ray."""
