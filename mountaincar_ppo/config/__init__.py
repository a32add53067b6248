"""Settings, presets and run configurations: their types, validation and YAML format."""
