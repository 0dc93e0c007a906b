"""Files and hub datasets, turned into prompts."""
