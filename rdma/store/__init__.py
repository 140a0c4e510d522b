"""What a server holds: expert stores, with their manifests, records and shards."""
