"""All that knows of what earlier releases wrote. Each module reads old data as today's code expects it."""
