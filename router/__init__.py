"""The HTTP front: schemas, text in and out, and placing requests on workers."""
