"""Lock a target, build it where no reader looks, and publish it atomically."""
