"""Pictures. The `reader` child decodes a file to pixels, and the `encoder` child embeds them as rows."""
