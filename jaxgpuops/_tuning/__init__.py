"""`jgo.tune` and `jgo.Tuning`: checks and times a step's ops on the user's own device."""
