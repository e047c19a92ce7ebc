"""Loading a state after files or weights have changed, with `allow=`."""
