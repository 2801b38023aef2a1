"""What every op shares: dispatch, transforms, sharding and kernel launch. It knows no op."""
