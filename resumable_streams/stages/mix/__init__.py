"""`rs.mix`: its node, its schedule of weights, and the choice of each row's source."""
