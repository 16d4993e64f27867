"""One file for each library that changes what happens to `.grad`."""
