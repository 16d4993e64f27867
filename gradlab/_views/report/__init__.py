"""The HTML report. Python prepares text and data; the files in assets/ present them."""
