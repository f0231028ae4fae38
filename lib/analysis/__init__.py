"""Reading run folders and drawing them."""
