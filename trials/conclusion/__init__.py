"""What a trial's runs come to. Nothing else decides a status, a headline or a doubt, and nothing here has an effect."""

from .luck import was_unlucky
from .one_run import is_decided, status_of
from .record import Conclusion, fits_words
from .rules import conclude

__all__ = ["Conclusion", "conclude", "fits_words", "is_decided", "status_of", "was_unlucky"]
