"""The paged cache: who uses each page, the pages themselves, and the two ways in which a model reads them."""
