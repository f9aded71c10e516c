"""transformers' own model code, on our attention and our parameters.

transformers takes seconds to import, so this package is imported only for a model that needs it.
"""

from transformers.utils import logging

# Its own handler would write lines that are not JSON.
logging.disable_default_handler()
logging.enable_propagation()
