"""Objects in buckets and on web servers. Nothing here is imported until a URL is used."""
