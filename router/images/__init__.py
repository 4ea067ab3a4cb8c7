"""The images of requests: fetching, decoding and cutting them into frames, all off the loop."""
