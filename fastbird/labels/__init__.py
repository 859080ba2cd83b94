"""Users' labels, in each form that they keep them."""
