"""Everything that the demo model knows about the world."""

from types import MappingProxyType


def _items(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(","))


_CAPITALS = _items(
    """France:Paris, Germany:Berlin, Italy:Rome, Spain:Madrid, Japan:Tokyo, China:Beijing,
    England:London, Russia:Moscow, Canada:Ottawa, Australia:Canberra, India:New Delhi,
    Brazil:Brasília, Egypt:Cairo, Portugal:Lisbon, Greece:Athens, Austria:Vienna, Poland:Warsaw,
    Norway:Oslo, Sweden:Stockholm, Finland:Helsinki, Denmark:Copenhagen, Ireland:Dublin,
    Belgium:Brussels, Switzerland:Bern, Hungary:Budapest, Czechia:Prague, Ukraine:Kyiv,
    Turkey:Ankara, Iceland:Reykjavik, Scotland:Edinburgh, Romania:Bucharest, Bulgaria:Sofia,
    Croatia:Zagreb, Serbia:Belgrade, Mexico:Mexico City, Argentina:Buenos Aires, Chile:Santiago,
    Peru:Lima, Colombia:Bogotá, Cuba:Havana, Venezuela:Caracas, Kenya:Nairobi, Nigeria:Abuja,
    Ghana:Accra, Morocco:Rabat, Ethiopia:Addis Ababa, Senegal:Dakar, Iran:Tehran, Iraq:Baghdad,
    Pakistan:Islamabad, Nepal:Kathmandu, Thailand:Bangkok, Vietnam:Hanoi, Indonesia:Jakarta,
    Malaysia:Kuala Lumpur, South Korea:Seoul, New Zealand:Wellington, Saudi Arabia:Riyadh,
    the Netherlands:Amsterdam, the Philippines:Manila, the United Kingdom:London,
    the United States:Washington"""
)
CAPITALS = MappingProxyType({pair.split(":")[0]: pair.split(":")[1] for pair in _CAPITALS})

CITIES = tuple(dict.fromkeys(CAPITALS.values())) + _items(
    """New York, San Francisco, Los Angeles, Chicago, Boston, Seattle, Toronto, Sydney, Shanghai,
    Hangzhou, Shenzhen, Hong Kong, Singapore, Mumbai, Dubai, Istanbul, Munich, Barcelona, Milan,
    Zurich, Osaka, Cape Town"""
)

CONDITIONS = _items("sunny, cloudy, rainy, snowy, windy, foggy, stormy, clear, overcast, humid")

# The words that the model can be asked to remember.
KEYWORDS = _items(
    """apple, banana, cherry, lemon, mango, orange, peach, pineapple, tomato, walnut, bear, camel,
    dolphin, eagle, elephant, falcon, giraffe, lion, otter, penguin, rabbit, tiger, whale, zebra,
    anchor, basket, candle, compass, guitar, hammer, ladder, lantern, mirror, pencil, piano,
    rocket, umbrella, violin, bridge, castle, desert, forest, garden, harbor, island, meadow,
    mountain, ocean, river, volcano, amber, copper, crystal, diamond, marble, purple, silver,
    velvet, comet, dragon, planet, rainbow, thunder, wizard"""
)

LARGEST_TERM = 20
NUMBER_NAMES = _items("zero, one, two, three, four, five, six, seven, eight, nine, ten")

SKY = "The sky is blue because air scatters blue light more than red light."
ONLY_A_DEMO = (
    "I am only a tiny demo model. Get the real one from huggingface.co/antirez/deepseek-v4-gguf."
)
