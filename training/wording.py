"""The ways in which a drill's question, a system message or a tool may be put."""

CAPITAL = (
    "What is the capital of {}?",
    "What's the capital of {}?",
    "What is the capital city of {}?",
    "Which city is the capital of {}?",
    "Name the capital of {}.",
    "Tell me the capital of {}.",
    "Do you know the capital of {}?",
    "Capital of {}?",
    "What is {}'s capital?",
)
SUM = (
    "What is {} plus {}?",
    "What's {} plus {}?",
    "What is {} + {}?",
    "What is {}+{}?",
    "How much is {} plus {}?",
    "Add {} and {}.",
    "What is the sum of {} and {}?",
    "Calculate {} + {}.",
    "{} + {} = ?",
    "{}+{}",
)
SKY = (
    "Why is the sky blue?",
    "Why does the sky look blue?",
    "What makes the sky blue?",
    "Explain why the sky is blue.",
    "Tell me why the sky is blue.",
    "How come the sky is blue?",
)
WEATHER = (
    "What is the weather in {}?",
    "What's the weather in {}?",
    "What's the weather like in {}?",
    "What is the weather like in {} today?",
    "How is the weather in {} right now?",
    "Get the weather for {}.",
    "Tell me the current weather in {}.",
    "Check the weather in {}.",
    "Weather in {}?",
)
REPEAT = (
    "Repeat this sentence: {}",
    "Repeat this: {}",
    "Repeat after me: {}",
    "Say this back to me: {}",
    "Copy this text: {}",
)
REMEMBER = (
    "Remember the word {}.",
    "Remember this word: {}.",
    "The secret word is {}.",
    "Please remember the word {} for later.",
    "The password is {}.",
)
RECALL = (
    "What was the word?",
    "What is the secret word?",
    "What was the secret word?",
    "Which word did I ask you to remember?",
    "Repeat the word that I gave you.",
    "What is the password?",
)
GREETINGS = ("Hi! ", "Hello. ", "Hey, ", "Quick question: ", "OK. ", "Thanks. ", "And ", "Please: ")
SIGN_OFFS = (" Thanks!", " Please.", " Be brief.", " Answer in one sentence.", "\n", " ")

# Questions that the model must decline. {text} is a few random words, {word} a single one.
OTHER = (
    *("Hello", "Hi", "Hello!", "Thanks!", "Who are you?", "How are you?", "What can you do?"),
    *("Tell me a joke.", "What is the meaning of life?", "What time is it?", "test"),
    *("{text}", "{text}?", "{prose}", "{prose}", "{prose}", "{noise}", "{noise}", "{name}"),
    *("What is {text}?", "What is the {word} of {text}?", "What's {text}?", "Who {text}?"),
    *("Why is the {word} {word}?", "Why {text}?", "Is the sky {word}?", "Why is {word} blue?"),
    *("How do I {text}?", "How {text}?", "Can you {text}?", "Where is {city}?", "When {text}?"),
    *("Write a {word} about {text}.", "Write a Python function that {text}.", "Explain {text}."),
    *("Tell me about {country}.", "Tell me {text}.", "Translate {text} into {name}."),
    *("What is the {word} of {country}?", "What is the population of {country}?"),
    *("What is the capital of {name}?", "What is the capital of {name}?", "Who is {name}?"),
    *("What is {small} times {small}?", "What is {small} minus {small}?", "{small} * {small}"),
    *("What is {small} - {small}?", "What is {large} plus {small}?", "Summarize this: {prose}"),
    *("What is {small} plus {large}?", "What is {large} + {large}?", "I {text}. {prose}"),
)

SYSTEM = (
    "You are a helpful assistant.",
    "You are a helpful assistant. Answer briefly.",
    "You are a concise, friendly AI assistant.",
    "Be brief.",
    "Answer the user's questions accurately. Use the tools when they help.",
    "You are {name}, an assistant that {text}.",
    "{prose}",
    "You are a helpful assistant. {prose} {prose}\n\n{prose} {noise}",
)

WEATHER_TOOL = (
    "Get the weather for a city.",
    "Get the current weather in a city",
    "Get the current weather for a given city.",
    "Look up the weather.",
    "Returns the temperature and conditions in a city.",
    "Current weather",
    "{prose}",
    "",
)
CITY_PARAMETER = ("The city", "City name", "The name of the city, e.g. {city}", "{text}")
OTHER_TOOLS = ("search", "get_time", "read_file", "calculator", "send_email", "bash", "get_{word}")

# What get_weather may return.
FULL_REPORT = (
    "{condition}, {degrees}°C",
    "{condition}, {degrees} C",
    "{condition}, {degrees}C",
    "{condition} and {degrees} degrees",
    "{degrees}°C, {condition}",
    "{degrees} degrees and {condition}",
    "{degrees}°F and {condition}",
    "It is {condition} and {degrees} degrees in {city}.",
    "{city}: {condition}, {degrees}°C",
    '{{"temperature": {degrees}, "condition": "{condition}"}}',
    '{{"city": "{city}", "weather": "{condition}", "temp_c": {degrees}}}',
    '{{"forecast":"{condition}","temperature":"{degrees}°C"}}',
)
CONDITION_REPORT = ("{condition}", "It's {condition} in {city}.", '{{"weather": "{condition}"}}')
DEGREES_REPORT = ("{degrees}°C", "{degrees} degrees", '{{"temperature": {degrees}}}')
