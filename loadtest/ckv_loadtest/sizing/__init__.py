"""`ckv size`: what one replica costs, and how many a service needs."""
