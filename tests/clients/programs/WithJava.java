import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Uses the client as it comes, so it offers an upgrade to HTTP/2. Java has no JSON reader, hence the patterns. */
public class WithJava {
    static final String BODY = """
        {"model": "m", "messages": [%s], "tools": [{"type": "function", "function": {"name": "weather",
         "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}}}]}""";
    static final Pattern MESSAGE = Pattern.compile("\"message\":(\\{.*\\}),\"logprobs\"");
    static final Pattern CALL_ID = Pattern.compile("\"tool_calls\":.*?\"id\":\"([^\"]+)\"");
    static final Pattern CITY = Pattern.compile("city\\W+(\\p{L}+)");

    public static void main(String[] arguments) throws Exception {
        HttpClient client = HttpClient.newHttpClient();
        String messages = "{\"role\": \"user\", \"content\": \"Do the work.\"}";
        for (int turn = 0; turn < 8; turn++) {
            HttpRequest request = HttpRequest.newBuilder(URI.create(arguments[0] + "/chat/completions"))
                .header("Content-Type", "application/json")
                .POST(HttpRequest.BodyPublishers.ofString(BODY.formatted(messages)))
                .build();
            String message = find(MESSAGE, client.send(request, HttpResponse.BodyHandlers.ofString()).body());
            if (!message.contains("\"tool_calls\"")) {
                System.out.println(message);
                return;
            }
            messages += ", %s, {\"role\": \"tool\", \"tool_call_id\": \"%s\", \"content\": \"Rain in %s\"}"
                .formatted(message, find(CALL_ID, message), find(CITY, message));
        }
    }

    static String find(Pattern pattern, String text) {
        Matcher matcher = pattern.matcher(text);
        if (!matcher.find()) {
            throw new IllegalStateException(text);
        }
        return matcher.group(1);
    }
}
