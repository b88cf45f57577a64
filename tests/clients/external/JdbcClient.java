import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.ResultSetMetaData;
import java.sql.SQLException;
import java.time.LocalDate;
import org.postgresql.PGResultSetMetaData;

/**
 * Usage: JdbcClient URL SQL [DATE...]. Prints every result with its metadata. System properties say how to ask:
 * runs, fetchSize, maxRows, transaction, readOnly, isolation and describeParameters.
 */
public class JdbcClient {
    private static final PrintStream OUT = new PrintStream(System.out, true, StandardCharsets.UTF_8);

    public static void main(String[] arguments) throws SQLException {
        try (Connection connection = DriverManager.getConnection(arguments[0])) {
            if (Integer.getInteger("isolation") != null) {
                connection.setTransactionIsolation(Integer.getInteger("isolation"));
            }
            connection.setReadOnly(Boolean.getBoolean("readOnly"));
            connection.setAutoCommit(!Boolean.getBoolean("transaction"));
            for (int run = 0; run < Integer.getInteger("runs", 1); run++) {
                run(connection, arguments);
                if (!connection.getAutoCommit()) {
                    connection.commit();
                }
            }
        }
    }

    private static void run(Connection connection, String[] arguments) throws SQLException {
        try (PreparedStatement statement = connection.prepareStatement(arguments[1])) {
            statement.setFetchSize(Integer.getInteger("fetchSize", 0));
            statement.setMaxRows(Integer.getInteger("maxRows", 0));
            if (Boolean.getBoolean("describeParameters")) {
                OUT.println("parameter " + statement.getParameterMetaData().getParameterTypeName(1));
            }
            for (int at = 2; at < arguments.length; at++) {
                statement.setObject(at - 1, LocalDate.parse(arguments[at]));
            }
            boolean hasRows = statement.execute();
            while (hasRows || statement.getUpdateCount() != -1) {
                if (hasRows) {
                    print(statement.getResultSet());
                }
                hasRows = statement.getMoreResults();
            }
        }
    }

    private static void print(ResultSet rows) throws SQLException {
        ResultSetMetaData columns = rows.getMetaData();
        PGResultSetMetaData origins = columns.unwrap(PGResultSetMetaData.class);
        while (rows.next()) {
            OUT.print("row");
            for (int column = 1; column <= columns.getColumnCount(); column++) {
                OUT.print(" " + rows.getObject(column));
            }
            OUT.println();
        }
        for (int column = 1; column <= columns.getColumnCount(); column++) {
            OUT.printf(
                "column %s %s of '%s', nullable %d, %s%n",
                columns.getColumnLabel(column),
                columns.getColumnTypeName(column),
                origins.getBaseTableName(column),
                columns.isNullable(column),
                origins.getFormat(column) == 0 ? "text" : "binary");
        }
    }
}
