"""The children that see: `reader` decodes a picture's file, and `encoder` turns its pixels into rows."""
