"""The papers' comparators, and measuring settings and models without publishing. No nightly job needs them."""
